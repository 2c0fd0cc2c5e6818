import pytest


def test_the_kernels_are_the_releases_meant(kernels):
    version = "import ipykernel, IPython; print(ipykernel.version_info[0], IPython.version_info[0])"
    assert kernels("ipykernel7").run(version).stdout.startswith("7 ")
    assert kernels("ipykernel6").run(version).stdout == "6 8\n"
    assert kernels("colab").run(version).stdout == "6 7\n"


def test_a_cell_runs_on_ranks_that_communicate(each_kernel):
    cell = each_kernel.run("%%ranks\nx = torch.tensor([rank + 1])\ndist.all_reduce(x)\nx.item(), world_size")
    assert cell.value == "ranks 0-3: (10, 4)"


def test_starting_again_replaces_the_world(kernel):
    kernel.run("%%ranks\nx = 1")
    kernel.run("old = world")
    assert "2 ranks" in kernel.run("%world 2 --seed 3 --strict  # smaller").stdout
    assert (
        kernel.run("old.closed, world.size, world.options.seed, 'x' in world").value == "(True, 2, 3, False)"
    )


def test_status_and_stop(kernel):
    kernel.run("%%ranks\nloss = 1")
    status = kernel.run("%world").stdout
    assert "4 ranks" in status and "memory" in status and "loss" in status
    kernel.run("%world stop")
    assert kernel.run("world.closed").value == "True"
    assert "`%world 4`" in kernel.run("%world").stdout
    assert kernel.run("%world STOP").stdout == "No world is running.\n"


def test_loading_again_keeps_the_world(kernel):
    kernel.run("import pgworld; pgworld.load_ipython_extension(get_ipython())")
    assert kernel.run("%%ranks\nworld_size").value == "ranks 0-3: 4"


def test_unloading_leaves_the_shell_as_it_was(kernel):
    kernel.run("shell = get_ipython()\n%unload_ext pgworld")
    try:
        left = "world.closed, shell.find_cell_magic('ranks'), 'showtraceback' in vars(shell)"
        assert kernel.run(left).value == "(True, None, False)"
    finally:
        kernel.run("%load_ext pgworld")


@pytest.mark.parametrize(
    "targets, label",
    [
        ("1", "rank 1"),
        ("0,2", "ranks 0,2"),
        ("[0, 1]", "ranks 0-1"),
        ("0-2", "ranks 0-2"),
        ("1::2", "ranks 1,3"),
        ("-1  # the last", "rank 3"),
        ("--targets 2:", "ranks 2-3"),
    ],
)
def test_targets(kernel, targets, label):
    cell = kernel.run(f"%%ranks {targets}\nprint('here')\n7")
    assert (cell.stdout, cell.value) == (f"[{label}] here\n", f"{label}: 7")


@pytest.mark.parametrize(
    "source, remedy",
    [
        ("%%ranks 4\n1", "has ranks 0-3"),
        ("%%ranks first\n1", "write them as"),
        ("%%ranks --all\n1", "unknown flag --all"),
        ("%world 4 --bakend gloo", "unknown flag --bakend"),
        ("%world 4 --backend mpi", "the backends are"),
        ("%world 4 --host torchrun", "host='processes'"),
        ("%world four", "`%world 4"),
        ("%world --strict", "number of ranks"),
        ("%world 0", "from 1 to"),
        ("%world 4 --seed x", "--seed"),
        ("%world 4 --backend 'gloo", "quotation"),
        ("%autoranks 9", "has ranks 0-3"),
        ("%%ranks\n%world 2", "a cell of their own"),
    ],
)
def test_bad_input_gets_one_line_and_costs_no_world(kernel, source, remedy):
    cell = kernel.attempt(source)
    assert (cell.error, cell.traceback) == ("UsageError", "")
    assert remedy in cell.stderr and cell.stderr.count("\n") == 1
    assert kernel.run("world.closed").value == "False"


@pytest.mark.parametrize("stop", ["%world stop", "world.close()"])
@pytest.mark.parametrize("source", ["%%ranks\n1", "%autoranks"])
def test_without_a_world(kernel, stop, source):
    kernel.run(stop)
    assert kernel.attempt(source).stderr == "UsageError: no world is running. Start one with `%world 4`.\n"


@pytest.mark.parametrize("magic, text", [("%world", "--backend"), ("%%ranks", "0-2"), ("%autoranks", "off")])
def test_help(kernel, magic, text):
    (page,) = kernel.run(f"{magic}?").reply["payload"]
    assert text in page["data"]["text/plain"]


def test_autoranks(each_kernel):
    kernel = each_kernel
    kernel.run("%autoranks")
    assert kernel.run("x = rank // 2\nx").value == "ranks 0-1: 0\nranks 2-3: 1"
    assert kernel.run("x;").value is None
    assert kernel.run("%%ranks 3\nx").value == "rank 3: 1"
    assert kernel.run("list(world['x'])").value == "[0, 0, 1, 1]"
    assert "%autoranks is on" in kernel.run("%world").stdout
    assert kernel.run("%%time\nprint(world_size)").stdout.startswith("[ranks 0-3] 4\nCPU times")
    assert "----> 2 1 / x" in kernel.attempt("pass\n1 / x").traceback
    assert kernel.attempt("x = = 1").traceback.count("SyntaxError") == 1
    kernel.run("%autoranks 1")
    assert kernel.run("rank").value == "rank 1: 1"
    kernel.run("%autoranks")
    assert kernel.attempt("rank").error == "NameError"


def test_autoranks_leaves_a_front_ends_own_code_alone(kernel):
    kernel.run("%autoranks on")
    kernel.run("first = 1", silent=True)
    kernel.run("second = 2", store_history=False)
    kernel.run("%world stop")
    assert kernel.run("first + second").value == "3"


def test_ipython_syntax_in_a_cell(each_kernel):
    kernel = each_kernel
    kernel.run("t = torch.zeros(1)")
    kernel.run("%%ranks\n%time t += rank")
    assert kernel.run("t.item(), [each.item() for each in world['t']]").value == "(0.0, [0.0, 1.0, 2.0, 3.0])"
    cell = kernel.run("%%ranks 1,2\n!echo rank {rank}\nsaid = !echo $RANK\nsaid[0]")
    assert (cell.stdout, cell.value) == ("[rank 1] rank 1\n[rank 2] rank 2\n", "rank 1: '1'\nrank 2: '2'")
    assert kernel.run("%%ranks\nrank;  # quiet").value is None
    assert kernel.run("%%ranks\r\n\r\n    a = ';'\r\n    a\r\n").value == "ranks 0-3: ';'"
    assert kernel.run("%%capture said\n%%ranks\nprint('hi')").stdout == ""
    assert kernel.run("said.stdout").value == r"'[ranks 0-3] hi\n'"


def test_a_variable_is_not_taken_for_a_magic_of_its_name(kernel):
    kernel.run("%%ranks\nconfig = 5")
    assert kernel.run("%%ranks\nconfig").value == "ranks 0-3: 5"
