import pytest

from pgworld.demo.exercises import exercise


@exercise
def check_double(double):
    assert double(2) == 4


def unwritten(x):
    raise NotImplementedError


def unsupported(x):
    raise NotImplementedError("this operator has no kernel")


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [(..., "not solved yet"), (unwritten, "not solved yet"), (lambda x: 2 * x, "correct")],
)
def test_verdicts(answer, verdict, capsys):
    check_double(answer)
    assert capsys.readouterr().out == f"{verdict}\n"


@pytest.mark.parametrize(("answer", "error"), [(abs, AssertionError), (unsupported, NotImplementedError)])
def test_a_wrong_answer_fails_with_its_reason(answer, error, capsys):
    with pytest.raises(error):
        check_double(answer)
    assert not capsys.readouterr().out
