"""A script that takes one training step of both sides, in plain PyTorch."""

import os
from typing import NamedTuple

from paritylab._codegen.layout import block, merged
from paritylab._codegen.program import Program
from paritylab._core import Key, Kind
from paritylab._core.trees import copied, row_count, split_rows
from paritylab._reproduce import plain
from paritylab._reproduce.problem import Problem
from paritylab._reproduce.wrapping import Wrapping, each_module, wrapping_of
from paritylab._result import place_named
from paritylab.engines import Plain

_UPDATED = (Kind.PARAMETER, Kind.OPTIMIZER)
_ALIKE = 3
"""The script's error may differ from the comparison's by this factor, since it draws other dropout masks."""
_ON_RANKS = """def on_rank(rank, is_candidate, ranks, folder):
    {choose_device}dist.init_process_group({backend!r}, f"file://{{folder}}/store", rank=rank, world_size=ranks)
    torch.save(run(is_candidate, rank=rank), f"{{folder}}/{{rank}}.pt")
    dist.destroy_process_group()


def on_ranks(is_candidate, ranks, rank):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (is_candidate, ranks, folder), ranks)
        return torch.load(f"{{folder}}/{{rank}}.pt")"""


class Target(NamedTuple):
    """The tensor that the script compares."""

    key: Key
    error: float
    limit: float
    rank: int


class _Side:
    def __init__(self, program: Program, problem: Problem, side: int, wrapping: Wrapping, key: Key) -> None:
        self.program, self.problem, self.side, self.wrapping, self.key = program, problem, side, wrapping, key
        self.recipe = problem.sides[side]
        self.takes_gradients = key.kind in _UPDATED and side == 0
        """Adam would turn the noise in a tiny gradient into a whole update."""

    def _called(self, field: str, *arguments: str) -> str:
        return plain.called(self.program, self.problem, self.side, field, *arguments)

    def _building(self) -> list[str]:
        program, problem, recipe = self.program, self.problem, self.recipe
        lines = plain.building(program, problem, self.side)
        lines += (
            [plain.loading(program, problem, self.side, "model", problem.weights[self.side])] if problem.weights else []
        )
        if recipe.checkpoint:
            partial, checkpoint = (
                program.imported("functools", "partial"),
                program.imported("torch.utils.checkpoint", "checkpoint"),
            )
            reentrant = recipe.checkpoint_kind == "reentrant"
            recomputed = f"{partial}({checkpoint}, module.forward, use_reentrant={reentrant})"
            lines += each_module(recipe.checkpoint, f"module = {{}}\nmodule.forward = {recomputed}")
        lines += [f"model.compile(backend={recipe.compile!r})"] if recipe.compile else []
        return lines + self.wrapping.lines

    def _forward(self, batch: str) -> str:
        loss = f"total = {self._called('loss', self.wrapping.called, batch)}"
        return plain.under_autocast(self.recipe, self.problem.device, loss)

    def _parts(self, count: int) -> str:
        """The name of the batch, or of the list of its parts."""
        assert self.problem.batches
        if (thing := ("parts", count)) not in self.program.names:
            whole = copied(self.problem.batches[0], self.problem.device)
            parts = [copied(split_rows(whole, n, count), self.problem.device) for n in range(count * (count > 1))]
            self.program.names[thing] = self.program.name(parts or whole, "parts" if parts else "batch")
        return self.program.names[thing]

    def _passes(self) -> list[str]:
        """Each microbatch has its own seed, so that both sides draw the same dropout masks."""
        assert self.problem.batches
        recipe, batch = self.recipe, self.problem.batches[0]
        ranks, count = recipe.engine.data_ranks, recipe.engine.data_ranks * recipe.microbatches
        if count == 1:
            return [f"torch.manual_seed({recipe.seed})", self._forward(self._parts(1)), "total.backward()"]
        rows = [row_count(split_rows(batch, index, count)) for index in range(count)]
        shares = [ranks * (each / sum(rows) if recipe.loss_weight == "rows" else 1) for each in rows]
        part = "rank" if recipe.microbatches == 1 else "part"
        share = f"{shares[0]!r}" if len(set(shares)) == 1 else f"{shares!r}[{part}]"
        lines = [
            f"torch.manual_seed({recipe.seed} + {part})",
            self._forward(f"{self._parts(count)}[{part}]"),
            "total.backward()" if set(shares) == {1} else f"(total * {share}).backward()",
        ]
        own = f"rank * {recipe.microbatches}, (rank + 1) * {recipe.microbatches}" if ranks > 1 else count
        return lines if part == "rank" else [block(f"for part in range({own})", lines)]

    def _converted(self) -> list[str]:
        key = self.key
        own = "p.detach()" if key.kind is not Kind.GRADIENT else "0 * p.detach() if p.grad is None else p.grad"
        whole = self.wrapping.whole.format("p")
        return [
            f"found = {{name: {own} for name, p in model.named_parameters(remove_duplicate=False)}}",
            f"found = dict(model.named_buffers()) | {{name: {whole} for name, p in found.items()}}",
            f"found = {self.program.name(self.problem.convert, 'convert')}(found)[{key.name!r}]",
        ]

    def _snapshot(self) -> list[str]:
        key, parameter = self.key, f"model.get_parameter({self.key.name!r})"
        if self.problem.convert and self.side and key.kind is not Kind.LOSS:
            return self._converted()
        group = f"next(group for group in optimizer.param_groups if any(p is {parameter} for p in group['params']))"
        tensor = {
            Kind.START: f"dict([*model.named_parameters(), *model.named_buffers()])[{key.name!r}].detach()",
            Kind.LOSS: "total.detach()",
            Kind.BUFFER: f"model.get_buffer({key.name!r})",
            Kind.SETTING: f"torch.tensor({group}[{key.entry!r}])",
            Kind.OPTIMIZER: f"optimizer.state[{parameter}].get({key.entry!r})",
            Kind.GRADIENT: f"{parameter}.grad",
            Kind.CLIPPED: f"{parameter}.grad",
        }.get(key.kind, f"{parameter}.detach()")
        whole = self.wrapping.whole.format("found")
        return [f"found = {tensor}", *[f"found = {whole}"] * (whole != "found")]

    def _while_readable(self, lines: list[str]) -> list[str]:
        return [block(f"with {self.wrapping.reading}", lines)] if self.wrapping.reading else lines

    def statements(self) -> list[str]:
        kind, recipe, wrapping = self.key.kind, self.recipe, self.wrapping
        lines = self._building()
        if kind in (*_UPDATED, Kind.SETTING):
            lines += [f"optimizer = {self._called('optimizer', wrapping.called)}", *wrapping.optimizer]
        if self.takes_gradients:
            lines.append(block("for name, p in model.named_parameters()", ["p.grad = gradients.get(name)"]))
        elif kind not in (Kind.START, Kind.SETTING):
            lines += self._passes()
            lines += [wrapping.clip.format(recipe.clip_norm)] if recipe.clip_norm and kind is not Kind.GRADIENT else []
        if kind in _UPDATED and self.side:
            each = f"name: {wrapping.whole.format('p.grad.clone()')}"
            named = f"{wrapping.called if wrapping.reading else 'model'}.named_parameters()"
            lines += self._while_readable([f"gradients = {{{each} for name, p in {named} if p.grad is not None}}"])
        lines += ["optimizer.step()"] * (kind in _UPDATED)
        return [*lines, *self._while_readable(self._snapshot()), "return found" + ", gradients" * (kind in _UPDATED)]

    def call(self, rank: int) -> list[str]:
        ranks, given = self.recipe.engine.ranks, f"is_candidate={bool(self.side)}"
        into = ("expected", "seen")[self.side] + (", _", ", gradients")[self.side] * (self.key.kind in _UPDATED)
        if ranks > 1:
            return [f"{into} = on_ranks({given}, ranks={ranks}, rank={min(rank, ranks - 1)})"]
        called = f"{into} = run({given}{', gradients=gradients' * self.takes_gradients})"
        if self.recipe.engine == Plain():
            return [called]
        begin = f"dist.init_process_group({_backend(self.problem)!r}, store=dist.HashStore(), rank=0, world_size=1)"
        return [begin, called, "dist.destroy_process_group()"]


def _backend(problem: Problem) -> str:
    return "gloo" if problem.device == "cpu" else "nccl"


def _fits(problem: Problem, key: Key) -> bool:
    readable = key.kind not in (Kind.INPUT, Kind.OUTPUT, Kind.ATTRIBUTE, Kind.TRACKED)
    steppable = key.kind not in _UPDATED or (problem.reference.engine == Plain() and not problem.convert)
    whole_loss = key.kind is not Kind.LOSS or all(r.engine.data_ranks * r.microbatches == 1 for r in problem.sides)
    stock = all(
        plain.is_plain(each) and not (each.checkpoint and each.checkpoint_kind == "fairscale") for each in problem.sides
    )
    return problem.steps == 1 and bool(problem.batches) and readable and steppable and whole_loss and stock


def draft(program: Program, problem: Problem, target: Target) -> plain.Draft | None:
    wrappings = [wrapping_of(program, recipe.engine, problem.device) for recipe in problem.sides]
    if not _fits(problem, target.key) or None in wrappings:
        return None
    sides = [_Side(program, problem, side, each, target.key) for side, each in enumerate(wrappings) if each]
    several = any(recipe.engine.ranks > 1 for recipe in problem.sides)
    parameters = "is_candidate" + ", rank=0" * several + ", gradients=None" * sides[0].takes_gradients
    functions = [block(f"def run({parameters})", merged(*(side.statements() for side in sides)))]
    calls = [line for side in sides[::-1] for line in side.call(target.rank)]
    calls.append(f"sys.exit(differs({place_named(*target.key.shown).replace('the', 'The', 1)!r}, seen, expected))")
    if any(recipe.engine != Plain() for recipe in problem.sides):
        program.imported("torch.distributed", alias="dist")
        loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
        calls.insert(0, f"{program.imported('os')}.environ['{_backend(problem).upper()}_SOCKET_IFNAME'] = {loopback!r}")
    if several:
        program.imported("tempfile")
        choose_device = "torch.cuda.set_device(rank)\n    " * (problem.device == "cuda")
        functions.append(_ON_RANKS.format(backend=_backend(problem), choose_device=choose_device))
    limit = plain.limit_for(target.error, target.limit)
    body = plain.comparing(problem.device, limit, functions, calls)
    # One side may have no tensor at all, or a NaN.
    errors = (max(limit, min(target.error, 1) / _ALIKE), _ALIKE * target.error if target.error < 1 else float("inf"))
    return plain.Draft(program, body, "" if target.key.kind in (Kind.START, Kind.SETTING) else "one step", errors)
