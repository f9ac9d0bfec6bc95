"""Counts and logs from inside an unmodified, adaptive Diffrax solve."""

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import effects as fx


def van_der_pol(t, y, _):
    fx.add_state("evaluations", 1)
    fx.log("visited", {"t": t, "y": y})
    return jnp.array([y[1], fx.get_state("damping") * (1 - y[0] ** 2) * y[1] - y[0]])


def solve(field=van_der_pol):
    term, controller = diffrax.ODETerm(field), diffrax.PIDController(rtol=1e-4, atol=1e-4)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 15, 0.1, jnp.array([2.0, 0.0]), stepsize_controller=controller)


g = jax.jit(fx.with_state(fx.with_logs(solve, capacity=2000)))
(solution, logs), state = g({"evaluations": 0, "damping": 4.0})
visited = logs["visited"].trim()
print(solution.stats["num_steps"], "steps took", state["evaluations"], "evaluations of the vector field")

if __name__ == "__main__":
    plt.plot(visited["t"], visited["y"][:, 0], ".", markersize=3)
    plt.gca().set(xlabel="t", ylabel="y", title="Every point that the solver tried, rejected steps included")
    plt.savefig("inside_a_solver.png")
    print("wrote inside_a_solver.png")
