import base64

WAIT_FOR_FILE = "while not os.path.exists({!r}): time.sleep(0.01)"


def test_lines_are_labelled_and_merged_in_whichever_cell_runs(each_kernel):
    for _ in range(2):
        cell = each_kernel.run(
            "%%ranks\nprint('start')\nprint('half', rank // 2)\nprint('end', file=sys.stderr)"
        )
        assert cell.stdout == "[ranks 0-3] start\n[ranks 0-1] half 0\n[ranks 2-3] half 1\n"
        assert cell.stderr == "[ranks 0-3] end\n"


def test_output_arrives_while_the_cell_runs(each_kernel, tmp_path):
    each_kernel.release_output()
    go = tmp_path / "go"
    source = f"%%ranks\nif rank == 2: print('early'); display('shown')\n{WAIT_FOR_FILE.format(str(go))}"
    cell = each_kernel.start(source)
    each_kernel.wait(cell, lambda cell: cell.displays)
    assert (cell.stdout, cell.displays) == ("[rank 2] early\n", [{"text/plain": "[rank 2] 'shown'"}])
    go.touch()
    assert each_kernel.finish(cell).error is None


def test_lines_are_never_torn(kernel):
    cell = kernel.run(
        "%%ranks\nfor part in 'ab':\n    print(part, rank, end=' ', flush=True)\n    dist.barrier()\n"
        "print()\nprint('no end', end='')"
    )
    assert sorted(cell.stdout.splitlines()) == [f"[rank {r}] a {r} b {r} " for r in range(4)] + [
        "[ranks 0-3] no end"
    ]


def test_a_print_of_several_lines_stays_together(kernel):
    cell = kernel.run("%%ranks 0,1\nprint(f'{rank}\\nsame')")
    assert cell.stdout == "[rank 0] 0\n[rank 0] same\n[rank 1] 1\n[rank 1] same\n"


def test_run_from_a_plain_cell_and_a_ranks_own_thread(each_kernel):
    cell = each_kernel.run(
        "import threading\ndef work():\n    thread = threading.Thread(target=print, args=['inside'])\n"
        "    thread.start(); thread.join()\nprint('before'); world.run(work); print('after')"
    )
    assert cell.stdout == "before\n[ranks 0-3] inside\nafter\n"


def test_logging_and_warnings(each_kernel):
    each_kernel.run(
        "import logging, warnings\nlog = logging.getLogger('early'); log.propagate = False\n"
        "log.handlers = [logging.StreamHandler()]"
    )
    cell = each_kernel.run("%%ranks\nlog.warning('logged')\nwarnings.warn('warned')")
    logged, warned, _ = cell.stderr.splitlines()
    assert logged == "[ranks 0-3] logged"
    assert warned.startswith("[ranks 0-3] ") and warned.endswith("UserWarning: warned")


def test_displays_keep_their_place_among_lines(each_kernel):
    cell = each_kernel.run(
        "%%ranks\nfrom IPython.display import HTML, clear_output\n"
        "clear_output(); print('a'); display(HTML('<i>rich</i>')); print('b')"
    )
    kinds = [message["msg_type"] for message in cell.messages[2:-1]]
    assert kinds == ["clear_output", "stream", "display_data", "stream"]
    assert cell.displays[0]["text/html"].endswith("[ranks 0-3]</pre><i>rich</i>")


def test_a_display_can_be_updated(kernel):
    cell = kernel.run("%%ranks 0,1\nhandle = display('old', display_id=True)\nhandle.update(rank)")
    assert [data["text/plain"] for data in cell.displays] == ["[rank 0] 0", "[rank 1] 1"]


def test_each_rank_draws_its_own_figure(each_kernel):
    each_kernel.run("import matplotlib.pyplot as plt")
    cell = each_kernel.run("%%ranks\nplt.figure(figsize=(1, 1))\ndist.barrier()\nplt.plot([0, rank // 2]);")
    assert cell.stdout == "[ranks 0-1]\n[ranks 2-3]\n"
    first, second = (base64.b64decode(data["image/png"]) for data in cell.displays)
    assert first != second and first.startswith(b"\x89PNG")
    assert each_kernel.run("%%ranks\npass").displays == []
    assert len(each_kernel.run("%%ranks 1\nplt.plot([1]); plt.show()").displays) == 1


def test_progress_bars_show_live_and_leave_one_line(each_kernel, tmp_path):
    go = tmp_path / "go"
    cell = each_kernel.start(
        "%%ranks\nfrom tqdm import tqdm\nfor _ in tqdm(range(2), 'outer'):\n"
        f"    for _ in tqdm(range(2), 'inner', leave=False):\n        {WAIT_FOR_FILE.format(str(go))}\n"
        "        dist.barrier()"
    )
    each_kernel.wait(cell, lambda cell: "[ranks 0-3] inner:   0%" in str(cell.displays))
    go.touch()
    each_kernel.finish(cell)
    assert cell.displays == []
    assert cell.stderr.startswith("[ranks 0-3] outer: 100%") and cell.stderr.count("\n") == 1


def test_64_ranks_stay_readable(kernel):
    kernel.run("%world 64")
    cell = kernel.run("%%ranks\nfor step in range(2):\n    print('step', step)\n    dist.barrier()\nrank")
    assert cell.stdout == "[ranks 0-63] step 0\n[ranks 0-63] step 1\n"
    assert len(cell.value.splitlines()) == 16 and "rank 63: 63" in cell.value


def test_the_last_expression_is_text_in_html(each_kernel):
    cell = each_kernel.run("%%ranks\nf'<script>{rank // 2}</script>'")
    assert "<script>" not in cell.result["text/html"]
    assert cell.result["text/html"].count("&lt;script&gt;") == 2


def test_rich_results(kernel):
    kernel.run("from IPython.display import HTML, Markdown\nimport matplotlib.pyplot as plt")
    html = kernel.run("%%ranks\nHTML(f'<i>{rank // 2}</i>')").result["text/html"]
    assert html.count("<i>") == 2 and "ranks 2-3" in html
    figure = kernel.run("%%ranks 0\nfigure, _ = plt.subplots(figsize=(1, 1)); plt.close(); figure")
    assert "data:image/png;base64" in figure.result["text/html"]
    markdown = kernel.run("%%ranks\nMarkdown('*alike*')")
    assert markdown.result is None and [data["text/markdown"] for data in markdown.displays] == ["*alike*"]


def test_showing_a_result_runs_no_collective(kernel):
    kernel.run(
        "%%ranks\nfrom torch.distributed import tensor, _functional_collectives as functional\n"
        "mesh = tensor.init_device_mesh('cpu', (4,))\n"
        "partial = tensor.DTensor.from_local(torch.ones(1), mesh, [tensor.Partial()])"
    )
    cell = kernel.run(
        "%%ranks 0\npending = functional.all_reduce(torch.ones(1), 'sum', mesh)\n{1: [partial, pending]}"
    )
    assert "Partial" in cell.value and "not yet waited for" in cell.value
    assert kernel.run("len(world.trace), world['pending'][0].completed").value == "(1, False)"


def test_pictures_and_traces_show_once(kernel):
    kernel.run("%%ranks\nimport pgworld\nwith pgworld.tracing() as trace:\n    dist.barrier()")
    assert kernel.run("%%ranks\ntrace").result["text/html"].count("pgworld-per-rank") == 0
    cell = kernel.run("%%ranks 0\npgworld.show(trace)")
    assert cell.result is None and len(cell.displays) == 1


def test_lines_written_past_a_bar_are_merged_without_it(kernel):
    cell = kernel.run(
        "%%ranks\nfrom tqdm import tqdm\n"
        "for step in tqdm(range(2), f'half {rank // 2}', file=sys.stdout):\n    tqdm.write(f'step {step}')"
    )
    starts = [line.partition(":")[0] for line in cell.stdout.splitlines()]
    assert starts == ["[ranks 0-3] step 0", "[ranks 0-3] step 1", "[ranks 0-1] half 0", "[ranks 2-3] half 1"]
