def test_variables_last_and_stay_out_of_the_notebook(kernel):
    kernel.run("%%ranks\nx = rank * 10")
    kernel.run("%%ranks\nx += 1")
    assert kernel.run("world['x'] == [1, 11, 21, 31], 'x' in globals()").value == "(True, False)"


def test_the_notebooks_names_are_seen_anew_until_a_rank_sets_its_own(kernel):
    kernel.run("rate = 1")
    kernel.run("%%ranks 0\nrate = 'mine'")
    kernel.run("rate = 2")
    assert kernel.run("%%ranks\nrate").value == "rank 0:    'mine'\nranks 1-3: 2"


def test_functions_and_classes_of_plain_cells_see_the_ranks_variables(kernel):
    kernel.run("import math\nclass Scaled:\n    def get(self):\n        return math.floor(scale * rank)")
    assert kernel.run("%%ranks 2,3\nscale = 1.5\nScaled().get()").value == "rank 2: 3\nrank 3: 4"


def test_a_model_and_its_optimizer_become_the_ranks_own(kernel):
    kernel.run(
        "model = torch.nn.Linear(1, 1, bias=False); torch.nn.init.zeros_(model.weight)\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=1)"
    )
    kernel.run("%%ranks\nmodel(torch.tensor([-1.0 * rank])).backward()\noptimizer.step()")
    weights = "model.weight.item(), [each.weight.item() for each in world['model']]"
    assert kernel.run(weights).value == "(0.0, [0.0, 1.0, 2.0, 3.0])"


def test_plain_cells_get_the_live_object(kernel):
    kernel.run("%%ranks\nx = torch.zeros(1)")
    kernel.run("world['x'][2].add_(5);")
    assert kernel.run("%%ranks 2\nx.item()").value == "rank 2: 5.0"


def test_earlier_results_are_not_copied_to_ranks(kernel):
    kernel.run("%%ranks\ntorch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))")
    kernel.run("%%ranks\nfor _ in range(2):\n    globals()")
    assert kernel.run("len(_), _ is Out[max(Out)]").value == "(4, True)"


def test_completion(each_kernel):
    kernel = each_kernel
    kernel.run("%%ranks 1\nsharded_weight = torch.ones(2)")
    assert "%%ranks\ny = sharded_weight" in kernel.complete("%%ranks\ny = sharded_w")
    assert "%%ranks\nsharded_weight.shape" in kernel.complete("%%ranks\nsharded_weight.sha")
    assert "%%ranks\ndist.all_reduce" in kernel.complete("%%ranks\ndist.all_r")
    assert any("sharded_weight" in text for text in kernel.complete("world['shar"))
    kernel.run("%world stop")
    assert kernel.complete("%%ranks\nsharded_w") == []


def test_a_plain_cell_may_reuse_a_ranks_name(kernel):
    kernel.run("%%ranks\nmodel = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))")
    kernel.run("model = world['model']")
    assert kernel.run("%%ranks\ntype(model).__name__").value == "ranks 0-3: 'DistributedDataParallel'"
