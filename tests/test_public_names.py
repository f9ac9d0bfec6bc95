"""The library as an editor shows it."""

import doctest
import inspect
import pickle
import pydoc

import pytest

import effects as fx
from tests.helpers import ROOT, import_nnx

PUBLIC = {name: getattr(fx, name) for name in fx.__all__ if name != "nn"}
PUBLIC |= {f"nn.{name}": getattr(fx.nn, name) for name in fx.nn.__all__}
METHODS = [
    "Layer.method",
    "Layer.unwrap",
    "Log.trim",
    "Stateful.init",
    "Stateful.init_from",
    "Stateful.jit",
    "Store.run",
    "Stateful.describe",
    "Stateful.make_jaxpr",
    "Store.jit",
    "Store.copy",
]
PUBLIC |= {name: getattr(PUBLIC[name.split(".")[0]], name.split(".")[1]) for name in METHODS}


@pytest.mark.parametrize("module", [fx, fx.nn])
def test_completion_offers_only_public_names(module):
    assert dir(module) == sorted(name for name in vars(module) if not name.startswith("_"))


@pytest.mark.parametrize("name", PUBLIC)
def test_help_explains_each_argument(name):
    member = PUBLIC[name]
    assert inspect.getdoc(member).count("\n") > 3
    if inspect.isfunction(member):
        assert "object at 0x" not in pydoc.render_doc(member)
        signature = inspect.signature(member)
        assert [p for p in signature.parameters if p != "self" and f"{p}: " not in member.__doc__] == []
        assert ("Returns:" in member.__doc__) == (signature.return_annotation is not None)


@pytest.mark.parametrize("name", ["", *PUBLIC])
def test_the_example_runs(name, default_types):
    if name == "from_nnx":
        import_nnx()
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC.get(name, fx)), {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 1 > failed


def test_a_pickle_names_no_private_module():
    logged = fx.with_logs(lambda: fx.log("x", 1), capacity=2)()[1]["x"]
    data = pickle.dumps([fx.Store({"n": 1}), logged])
    assert b"effects._" not in data and pickle.loads(data)[1].trim().tolist() == [1]


def test_a_store_and_a_log_pickled_by_release_0_1_0_load():
    """The file is a released format. Never make it again."""
    store, logged = pickle.loads((ROOT / "tests/data/store_and_log_1.pickle").read_bytes())
    assert (type(store), store.jit(lambda: fx.get_state("opt")["count"])()) == (fx.Store, 3)
    assert (type(logged), logged.trim().tolist()) == (fx.Log, [7])
