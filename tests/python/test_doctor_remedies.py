"""Following a remedy removes its problem. The commands are carried out on a model of the machine.

The model has its own account of drivers, toolkits and PyTorch builds, so that it can contradict the doctor's tables.
"""

import itertools
import re
import shlex
from dataclasses import replace

import pytest

from fatops.binaries.contents import Fatbins
from fatops.binaries.driver import Driver, Gpu
from fatops.binaries.fit import find_fit
from fatops.doctor.judge import find_problems
from fatops.doctor.machine import Extension, Library, Machine, Nvcc, Selection, Toolchain, Torch

ARCHS = (35, 37, 50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121)
DRIVERS = {460: (11, 2), 470: (11, 4), 535: (12, 2), 570: (12, 8), 580: (13, 0), 595: (13, 2)}
NEWEST_DRIVER = 595
# For each toolkit that was ever published, from 10.2 on: its oldest and newest architecture.
TOOLKITS = {
    (10, 2): (35, 75),
    (11, 0): (35, 80),
    **{(11, minor): (35, 86) for minor in range(1, 8)},
    (11, 8): (35, 90),
    **{(12, minor): (50, 90) for minor in range(7)},
    (12, 8): (50, 120),
    (12, 9): (50, 121),
    **{(13, minor): (75, 121) for minor in range(3)},
}
PYTORCH_ARCHS = {
    (10, 2): (37, 50, 60, 70, 75),
    **dict.fromkeys([(11, 3), (11, 6), (11, 7)], (37, 50, 60, 70, 75, 80, 86)),
    (11, 8): (37, 50, 60, 70, 75, 80, 86, 90),
    **dict.fromkeys([(12, 1), (12, 4), (12, 6)], (50, 60, 70, 75, 80, 86, 90)),
    **dict.fromkeys([(12, 8), (13, 0), (13, 2)], (75, 80, 86, 90, 100, 120)),
}
WHEEL = Library("0.1.0", (12, 9), tuple(f"sm_{arch}" for arch in (50, 60, 70, 75, 80, 90, 100, 120)))


def archs_of(toolkit):
    oldest, newest = TOOLKITS[toolkit]
    return tuple(arch for arch in ARCHS if oldest <= arch <= newest and (arch != 103 or toolkit >= (12, 9)))


def drives(series, capability):
    last = 470 if capability < 50 else 580 if capability < 75 else NEWEST_DRIVER
    return min(toolkit for toolkit in TOOLKITS if capability in archs_of(toolkit)) <= DRIVERS[series] and series <= last


def nvcc(toolkit, home="/opt/cuda"):
    return Nvcc(f"{home}/bin/nvcc", toolkit, archs_of(toolkit), newest_gcc=11)


def tools(toolkit, **facts):
    return Toolchain("/opt/cuda", nvcc(toolkit), **{"gcc": 11, **facts}) if toolkit else Toolchain(**facts)


def pytorch(release, cuda):
    if cuda is None:
        return Torch(f"{release}.0+cpu")
    known = tuple(f"{arch // 10}.{arch % 10}" for arch in ARCHS if arch <= max(PYTORCH_ARCHS[cuda]) + 1)
    return Torch(f"{release}.0+cu{cuda[0]}{cuda[1]}", cuda, tuple(f"sm_{arch}" for arch in PYTORCH_ARCHS[cuda]), known)


def release_of(torch):
    return tuple(map(int, torch.version.split(".")[:2]))


class World:
    def __init__(self, cards, series, **facts):
        self.cards, self.series = cards, series
        self.facts = Machine(**{"python": (3, 10), "fatops": WHEEL, "selected": (), "has_card": True, **facts})
        self.conda_toolkit = None

    def change(self, **facts):
        self.facts = replace(self.facts, **facts)

    def describe(self):
        facts, driver, selected = self.facts, None, []
        if self.series:
            shown = [card for card in self.cards if drives(self.series, card)]
            visible = facts.environment.get("CUDA_VISIBLE_DEVICES")
            if visible is not None:
                shown = [card for index, card in enumerate(shown) if str(index) in visible.split(",")]
            gpus = tuple(Gpu(index, "GPU", card) for index, card in enumerate(shown))
            driver = Driver(str(self.series), DRIVERS[self.series], gpus, None if gpus else "CUDA_ERROR_NO_DEVICE")
            for gpu in gpus:
                library = facts.fatops
                fit = find_fit([Fatbins(library.images, library.toolkit)], gpu.capability, driver.cuda)
                runs = (
                    fit.runs and library.toolkit[0] <= driver.cuda[0] and "CUDA_FORCE_PTX_JIT" not in facts.environment
                )
                selected.append(Selection(gpu.device, "an image", "sass" if runs else "cpu", "", runs))
        return replace(facts, driver=driver, selected=(*selected, Selection("cpu", "avx2", "cpu", "")))

    def follow(self, way):
        commands = re.findall(r"^    (.+)", way, re.MULTILINE)
        assert commands, way
        for command in commands:
            self.run(command)

    def run(self, command):
        for pattern, action in ACTIONS.items():
            match = re.fullmatch(pattern, command)
            if match:
                return action(self, *match.groups())
        raise AssertionError(f"the model does not know: {command}")

    def install_driver(self, series=NEWEST_DRIVER):
        self.series = int(series)

    def new_python(self, minor):
        self.change(python=(3, int(minor)))

    def install_pytorch(self, release, major="13", minor="2"):
        before, torch = self.facts.torch, pytorch(release, (int(major), int(minor)))
        same_release = before and before.version and release_of(before) == release_of(torch)

        def afterwards(extension):
            if before and not same_release:
                return replace(extension, load_error="undefined symbol: _ZN3c104goneEv")
            return replace(extension, load_error=None) if "libc10_cuda" in str(extension.load_error) else extension

        self.change(torch=torch, extensions=tuple(map(afterwards, self.facts.extensions)))

    def install_toolkit(self, major, minor):
        self.conda_toolkit = int(major), int(minor)
        assert self.conda_toolkit >= (11, 3), "NVIDIA's channel has no such label"

    def export(self, assignments):
        for name, value in (word.split("=", 1) for word in shlex.split(assignments)):
            toolchain = self.facts.toolchain
            if name == "CUDA_HOME":
                here = [each.version for each in toolchain.others if each.home == value]
                downloaded = re.findall(r"/usr/local/cuda-(\d+)\.(\d+)", value)
                toolkit = here[0] if here else tuple(map(int, downloaded[0])) if downloaded else self.conda_toolkit
                assert {gpu.capability for gpu in self.describe().gpus if gpu.capability >= 50} <= set(
                    archs_of(toolkit)
                )
                self.change(toolchain=replace(toolchain, home=value, nvcc=nvcc(toolkit, value), links_cudart=True))
            elif name == "CC":
                self.change(toolchain=replace(toolchain, gcc=int(value.partition("-")[2])))
            elif name == "LIBRARY_PATH":
                self.change(toolchain=replace(toolchain, links_cudart=True))
            self.change(environment={**self.facts.environment, name: value})

    def unset(self, names):
        self.change(environment={k: v for k, v in self.facts.environment.items() if k not in names.split()})

    def rebuild_extensions(self, listed):
        torch, compiler, words = self.facts.torch, self.facts.toolchain.nvcc, listed.replace("+PTX", "").split(";")
        archs = [int(word.replace(".", "")) for word in words]
        assert compiler.version[0] == torch.cuda[0]
        assert set(archs) <= set(compiler.capabilities)
        assert set(words) <= set(torch.known_archs)
        built = (Fatbins((*(f"sm_{arch}" for arch in archs), f"compute_{archs[-1]}"), compiler.version),)
        self.change(extensions=tuple(replace(each, fatbins=built, load_error=None) for each in self.facts.extensions))

    def rebuild_fatops(self, listed):
        compiler, archs = self.facts.toolchain.nvcc, listed.split(";")
        assert compiler.version >= (12, 0)
        assert set(map(int, archs)) <= set(compiler.capabilities)
        images = tuple(f"sm_{arch}" for arch in archs)
        self.change(fatops=replace(self.facts.fatops, toolkit=compiler.version, images=images))

    def enable_dropins(self):
        self.change(fatops=replace(self.facts.fatops, dropins_enabled=True))

    def remove_lock(self):
        self.change(toolchain=replace(self.facts.toolchain, stale_locks=()))


PIP = "python -m pip install --force-reinstall"
ACTIONS = {
    r"sudo ubuntu-drivers install": World.install_driver,
    r"sudo apt install nvidia-driver-(\d+)": World.install_driver,
    r"conda create .* python=3\.(\d+) && .*": World.new_python,
    rf'{PIP} "torch==([\d.]+)\.\*" torchvision --index-url \S+/cu(\d\d)(\d)': World.install_pytorch,
    rf'{PIP} "torch==([\d.]+)\.\*" torchvision': World.install_pytorch,
    r"conda install -c nvidia/label/cuda-(\d+)\.(\d+)\.0 cuda-toolkit": World.install_toolkit,
    r"conda install -c nvidia/label/cuda-\$\(.*torch.version.cuda.*": lambda world: world.install_toolkit(
        *world.facts.torch.cuda
    ),
    r"export (.+)": World.export,
    r"unset (.+)": World.unset,
    rf'TORCH_CUDA_ARCH_LIST="(.+)" {PIP} .* \.': World.rebuild_extensions,
    rf'FATOPS_CUDA_ARCHS="(.+)" {PIP} .* \.': World.rebuild_fatops,
    r"fatops enable": World.enable_dropins,
    r"rm .+/lock": World.remove_lock,
    r"sudo apt install g\+\+-\d+|ln -sf .+|nvidia-smi": lambda world: None,
}


def ways(problem):
    return re.split(r"\n(?=Or\b)", problem.fix)


def assert_remedies_work(cards, series, **facts):
    """Every way of every remedy removes its problem, and following the first each time ends with none."""
    for problem in find_problems(World(cards, series, **facts).describe()):
        for way in ways(problem):
            world = World(cards, series, **facts)
            world.follow(way)
            after = world.describe()
            assert (problem.name, problem.what) not in [(each.name, each.what) for each in find_problems(after)], way
            assert len(after.gpus) == len(cards) or "CUDA_VISIBLE_DEVICES" in way, way
    world, history = World(cards, series, **facts), []
    while find_problems(world.describe()):
        history.append(find_problems(world.describe())[0])
        assert len(history) < 10, history
        world.follow(ways(history[-1])[0])
    assert len(world.describe().gpus) == len(cards), history
    return world.facts


PYTORCHS = [
    None,
    Torch("2.16.0", error="it is broken"),
    *(pytorch(release, None) for release in ("2.7", "2.16")),
    pytorch("1.7", (10, 2)),
    pytorch("1.13", (11, 7)),
    pytorch("2.1", (11, 8)),
    pytorch("2.7", (12, 6)),
    pytorch("2.14", (13, 0)),
    pytorch("2.16", (12, 6)),
    pytorch("2.16", (13, 2)),
]


@pytest.mark.parametrize(
    "cards", [(52,), (70,), (75,), (86,), (89,), (90,), (103,), (120,), (61, 86), (86, 120)], ids=str
)
def test_drivers_pytorchs_and_toolkits(cards):
    drivers = [series for series in DRIVERS if all(drives(series, card) for card in cards)]
    extension = Extension("ops", "/site/ops.so", (Fatbins(("sm_80",)),))
    # The toolkits take turns, so that each PyTorch meets another under each driver.
    toolkits = itertools.cycle([None, (10, 2), (11, 7), (12, 6), (13, 0)])
    for (series, torch), toolkit in zip(itertools.product(drivers, PYTORCHS), toolkits):
        end = assert_remedies_work(cards, series, torch=torch, toolchain=tools(toolkit), extensions=(extension,))
        if torch and min(cards) >= 75:
            assert release_of(end.torch) >= release_of(torch), (series, torch, toolkit)


@pytest.mark.parametrize("card", [61, 89, 120])
@pytest.mark.parametrize(
    "facts",
    [
        {"fatops": Library("0.1.0", None, ())},
        {"fatops": Library("0.1.0", (13, 0), ("sm_90",)), "toolchain": tools((13, 0))},
        {"fatops": Library("0.1.0", (12, 9), ("compute_50",)), "toolchain": tools(None)},
        {"environment": {"CUDA_FORCE_PTX_JIT": "1"}},
        *({"environment": {"TORCH_CUDA_ARCH_LIST": archs}} for archs in ("86", "7.5", "3.5", "Hopper")),
        {"environment": {"CUDA_HOME": "/x"}, "toolchain": Toolchain("/x", others=(nvcc((10, 2), "/a b"),), gcc=11)},
        {"toolchain": tools((11, 8), others=(nvcc((13, 0), "/c"), nvcc((12, 6), "/a"), nvcc((12, 8), "/b")))},
        {"toolchain": tools((12, 6), gcc=14, links_cudart=False, stale_locks=("/a/lock",))},
        {"toolchain": tools((12, 6), links_cudart=False, cudart_elsewhere="/opt/cuda/lib/libcudart.so.12")},
        {"torch": pytorch("1.13", (11, 7)), "python": (3, 7)},
        {"extensions": (Extension("ops", "/ops.so", (Fatbins(("compute_50",), (12, 9)),)),)},
        {"extensions": (Extension("ops", "/ops.so", load_error="loading it killed Python with signal 11"),)},
        {"extensions": (Extension("MultiScaleDeformableAttention", "/ops.so", load_error="invalid ELF header"),)},
        {"extensions": (Extension("mmcv._ext", "/ops.so", load_error="invalid ELF header"),)},
        *(
            {"torch": pytorch("2.7", None), "extensions": (Extension("ops", "/ops.so", load_error=error),)}
            for error in ("libc10_cuda.so: cannot open", "libcudart.so.10.2: cannot open")
        ),
    ],
)
def test_the_other_faults(card, facts):
    assert_remedies_work((card,), 570, **{"torch": pytorch("2.7", (12, 6)), "toolchain": tools((12, 6)), **facts})


@pytest.mark.parametrize("series", [None, 595])
@pytest.mark.parametrize(("card", "clue"), [(37, "Kepler"), (61, "sm_50 to sm_70")])
def test_a_card_that_new_drivers_do_not_show(series, card, clue):
    world = World((card,), series)
    (problem,) = find_problems(world.describe())
    (way,) = (way for way in ways(problem) if clue in way)
    world.follow(way)
    assert world.describe().capabilities == [card]


def test_ptx_that_no_driver_of_the_older_card_compiles_is_rebuilt():
    extension = Extension("ops", "/ops.so", (Fatbins(("sm_61", "compute_75"), (13, 2)),))
    assert_remedies_work((61, 86), 580, torch=pytorch("2.7", (12, 6)), extensions=(extension,))
