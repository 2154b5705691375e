"""Recording and replaying, on the stand-in and on a real GPU."""

import weakref

import pytest
import torch

from splitreel.parallel.graphs import Recording, recorder_for, unowned
from splitreel.parallel.group import Group

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])


class Echo:
    """A peer that returns what it is sent."""

    name, exchanges = "echo", 0

    def start(self, sends, recvs):
        self.exchanges += 1
        return lambda: recvs[0][1].copy_(sends[0][1])

    def mark(self):
        return None


def test_a_replay_reads_its_buffers_anew_and_only_a_replay_exchanges(device):
    group, x, scale = Group(Echo(), range(2), 0, torch.device(device)), torch.ones(4, device=device), [2]

    def function():
        answer = torch.empty_like(x)
        pending = group.exchange({1: x * scale[0]}, {1: answer}, "echo")
        meanwhile = x + 1
        pending.wait()
        return answer + meanwhile

    function()
    recording = Recording(function, [group], recorder_for(group.device))
    x.fill_(5)
    first = recording.replay([group])
    x.fill_(7)
    output, is_same = recording.check(function, [group])
    assert (first.tolist(), output.tolist(), is_same) == ([16] * 4, [22] * 4, True)
    assert group.link.exchanges == group.traffic.collectives["echo"] == 3
    scale[0] = 3  # which the replay knows nothing of
    output, is_same = recording.check(function, [group])
    assert (output.tolist(), is_same) == ([29] * 4, False)


def test_reading_a_value_fails_a_recording_and_leaves_the_device_usable(device):
    x, recorder = torch.ones(4, device=device), recorder_for(torch.device(device))
    with pytest.raises(RuntimeError):
        Recording(lambda: x * x.sum().item(), [], recorder)
    torch.cuda.empty_cache()
    assert (x + torch.rand_like(x)).min() >= 1 and Recording(lambda: x * 3, [], recorder).replay([]).sum() == 12


def test_an_unowned_view_shares_memory_and_does_not_keep_it(device):
    whole = torch.arange(12.0, device=device)
    view, storage = unowned(whole.view(3, 4)[1:, ::2]), weakref.ref(whole.untyped_storage())
    whole += 1
    assert view.tolist() == [[5, 7], [9, 11]]
    del whole
    assert storage() is None
