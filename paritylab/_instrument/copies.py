"""Finding the copies of a job's networks that it never calls, such as weight averages and target networks."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn

from paritylab._instrument.discovery import Family, is_copy, modules_in_reach
from paritylab._instrument.networks import JobReader, Network
from paritylab._instrument.probes import WeightProbe
from paritylab._instrument.shadows import Shadow, address, shadows_in_reach


def _current(root: nn.Module) -> Iterator[Tensor]:
    if isinstance(root, Shadow):
        root.refresh()
    return root.parameters()


class Copies:
    def __init__(self, family: Family, remark: Callable[[str], None]) -> None:
        self._family, self._remark = family, remark
        self._waiting: dict[nn.Module, WeightProbe] = {}
        """Those that are read only once they change."""
        self._unlike: set[nn.Module] = set()
        """Lists of tensors with the weights' shapes and other values, such as a momentum that is kept by hand."""
        self._shadows: list[Shadow] = []
        self._passed_over: set[object] = set()

    def _wait_for(self, root: nn.Module) -> None:
        if root not in self._waiting:
            self._waiting[root] = WeightProbe(lambda: _current(root))

    def modules(
        self, networks: list[Network], is_new: Callable[[nn.Module], bool], at_once: bool
    ) -> Iterator[nn.Module]:
        """Yields the copies that are to be read now."""
        for root in dict.fromkeys(map(self._family.top, modules_in_reach())):
            if is_new(root) and any(is_copy(root, network.root) for network in networks):
                if at_once:
                    yield root
                else:
                    self._wait_for(root)

    def lists(self, networks: list[Network], reader: JobReader, held: list[Tensor], at_once: bool) -> list[Shadow]:
        """The same for lists and dicts of tensors. One that is only near the weights may be an old checkpoint."""
        holders, found = [slot.holder for slot in reader.own_slots()] + held, []
        known = [each for holder in holders for each in (holder, holder.grad)]
        known += [
            each
            for state in reader.local_optimizer.state.values()
            if isinstance(state, dict)
            for each in state.values()
        ]
        known += [each for shadow in self._shadows for each in _current(shadow)]
        addresses = {address(each) for each in known if isinstance(each, Tensor)}
        for network in (network for network in networks if not isinstance(network.root, Shadow)):
            slots = JobReader([Network(network.root)]).own_slots()
            weights = {slot.name: slot.holder for slot in slots if slot.offset is None}
            if not any(weight.requires_grad for weight in weights.values()):
                continue
            for shadow in shadows_in_reach(weights, addresses, self._passed_over):
                self._shadows.append(shadow)
                if at_once and shadow.distance(weights) == 0:
                    found.append(shadow)
                else:
                    self._unlike |= set() if shadow.is_near(weights) else {shadow}
                    self._wait_for(shadow)
        return found

    def changed(self) -> Iterator[nn.Module]:
        for root in [root for root, probe in self._waiting.items() if probe.has_changed()]:
            del self._waiting[root]
            if isinstance(root, Shadow) and root in self._unlike:
                self._remark(f"`{root.label}`, which holds a changing tensor for each weight, outside the optimizer.")
            else:
                yield root
