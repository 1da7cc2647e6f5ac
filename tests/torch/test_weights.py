"""The answer follows the module's weights, however they change. All cases share one traced graph."""

import gc
import sys
import weakref

import numpy as np
import pytest

from neurun_py.session import Session
from support.pytorch import assert_close, nn, torch

WIDTH = 96  # the weight is large enough to be watched by its address, and the bias is compared


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("scale", torch.rand(WIDTH))
        self.shift = torch.rand(WIDTH)

    def forward(self, x):
        return self.linear(x) * self.scale + self.shift


@pytest.fixture
def sessions(monkeypatch):
    """Weak references to all that are made."""
    made, start = [], Session.__init__
    monkeypatch.setattr(Session, "__init__", lambda self, *given: made.append(weakref.ref(self)) or start(self, *given))
    return made


def follower(module):
    """A function that checks the compiled module against the module, and gives their answer."""
    compiled, x = torch.compile(module, backend="neurun"), torch.randn(2, WIDTH)

    def answer():
        assert_close(result := compiled(x), module(x))
        return result

    return answer


def test_each_kind_of_change_is_followed_and_nothing_else_costs_a_plan(sessions):
    module = Scaled()
    linear, answer = module.linear, follower(module)
    changes = [
        lambda: linear.weight.mul_(2),
        lambda: linear.weight.data.mul_(2),
        lambda: linear.weight.data[50, 50].add_(1),
        lambda: linear.bias.data.add_(1),
        lambda: np.negative(array := linear.weight.detach().numpy(), out=array),
        lambda: setattr(linear.weight, "data", torch.randn(WIDTH, WIDTH)),
        lambda: setattr(linear, "weight", nn.Parameter(torch.randn(WIDTH, WIDTH))),
        lambda: module.load_state_dict(Scaled().state_dict()),
        lambda: module.scale.data.add_(1),
        lambda: setattr(module, "shift", torch.rand(WIDTH)),
    ]
    before = answer()
    for change in changes:
        change()
        assert not torch.equal(before, before := answer())
    linear.weight.data = linear.weight.data.clone()
    answer(), answer()
    assert len(sessions) == 1 + len(changes)


@pytest.mark.parametrize(("lend", "is_late"), [(torch.Tensor.numpy, 0), (np.from_dlpack, 0), (torch.Tensor.numpy, 1)])
def test_an_array_that_is_kept_still_writes_to_the_weight(lend, is_late):
    answer = follower(module := Scaled())
    if is_late:  # the array takes the place of a harmless alias
        state = module.state_dict()
        answer()
        del state
    array = lend(module.linear.weight.detach())
    if not array.flags.writeable:
        pytest.skip("this numpy makes such an array read-only")
    before = answer()
    for _ in range(2):
        array[50, 50] += 1
        assert not torch.equal(before, before := answer())
        module.linear.weight.add_(1)
        assert array[0, 0] == module.linear.weight[0, 0]


def test_weights_in_a_mapped_file_are_followed_through_their_aliases(tmp_path):
    torch.save(Scaled().state_dict(), tmp_path / "weights.pt")
    module, state = Scaled(), torch.load(tmp_path / "weights.pt", mmap=True)
    module.load_state_dict(state, assign=True)
    with torch.enable_grad():
        learning = module(torch.randn(2, WIDTH, requires_grad=True))
    before = (answer := follower(module))()
    # Neither the file, the state nor autograd makes each call compare the weight.
    assert torch._C._is_cow_tensor(module.linear.weight) == (sys.platform == "linux") and learning.grad_fn
    state["linear.weight"].add_(1)
    assert not torch.equal(before, answer())


def test_modules_that_share_a_graph_keep_their_own_sessions_while_they_live(sessions):
    answers = [follower(Scaled()) for _ in range(3)]
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for answer in answers * 2:
        answer()
    assert (len(sessions), torch._dynamo.utils.counters["stats"]["unique_graphs"]) == (3, graphs + 1)
    del answers[1:], answer
    gc.collect()
    assert [session() is None for session in sessions] == [False, True, True]


def test_a_buffer_that_keeps_changing_stops_costing_plans(sessions):
    answer = follower(module := Scaled())
    for _ in range(8):
        answer()
        module.scale += 1
    assert len(sessions) == 3


def test_weights_are_followed_where_inductor_is_set_to_freeze():
    with torch._inductor.config.patch(freezing=True):
        answer = follower(module := Scaled())
        answer()
        module.linear.weight.data.mul_(2)
        answer()
        module.linear.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))
        answer()
        follower(Scaled())()
