"""Trains a BatchNorm network over several processes, with sharded parameters and per-shard dropout.

Start it once on each host. On a cluster that JAX detects (Slurm, Cloud TPU, Open MPI) it needs no arguments.
"""

import argparse
import json

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import effects as fx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--coordinator", metavar="HOST:PORT")
parser.add_argument("--processes", type=int)
parser.add_argument("--rank", type=int)
parser.add_argument("--cpu-devices", type=int, help="use this many CPU devices in each process")
options = parser.parse_args()
if options.cpu_devices:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", options.cpu_devices)
if options.processes != 1:
    jax.distributed.initialize(options.coordinator, options.processes, options.rank)

mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
rows, everywhere = jax.NamedSharding(mesh, P("data")), jax.NamedSharding(mesh, P())


@jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"))
def network(x):
    for layer in "first", "second":
        x = fx.nn.linear(x, 16 * mesh.size, name=f"{layer}/linear")
        x = fx.nn.batch_norm(x, name=f"{layer}/norm", training=True, momentum=0.5, axis_name="data")
        x = fx.nn.dropout(jax.nn.relu(x), 0.2, training=True)
    return x


def step(x):
    _, grads = fx.value_and_grad(lambda: jnp.mean((network(x) - 1) ** 2))()
    fx.set_states({name: param - 0.5 * grads[name] for name, param in fx.get_states("params/*").items()})


data = np.random.default_rng(0).normal(size=(8 * mesh.size, 4 * mesh.size)).astype("float32")
x = jax.make_array_from_callback(data.shape, rows, lambda index: data[index])

init, key = fx.with_state(network).init, jax.random.key(0)
shardings = fx.match(jax.eval_shape(init, key, x), {"params/*": rows, "*": everywhere})
state = jax.jit(init, out_shardings=shardings)(key, x)
train = jax.jit(fx.with_state(step), out_shardings=(None, shardings), donate_argnums=0)
for _ in range(5):
    _, state = jax.block_until_ready(train(state, x))
print(json.dumps({name: np.asarray(value).tolist() for name, value in fx.split(state, ("*/mean", "*/var"))[0].items()}))
