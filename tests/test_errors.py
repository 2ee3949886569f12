"""An error carries its options, and each front end spells them."""

import ast
import pickle
from functools import partial
from pathlib import Path
from string import Formatter

import pytest

import pathembed
from pathembed.cli.output import printable
from pathembed.errors import Message, Option, UsageError, as_flag
from pathembed.support.processes import Worker
from tests.support.release import flags_of


def refuse(value):
    raise UsageError(Message("{slide_mpp} is {!r}. Try {device:cpu}, or {}.", value, Option("k")))


def test_each_front_end_spells_the_options_and_leaves_users_text_alone():
    with pytest.raises(UsageError) as caught:
        refuse("{folds} --where `k`")
    error = caught.value
    assert error.options == ["slide_mpp", "device", "k"]
    assert str(error) == "`slide_mpp` is '{folds} --where `k`'. Try `device='cpu'`, or `k`."
    assert printable(error) == "--slide-mpp is '{folds} --where `k`'. Try --device cpu, or -k."


def test_options_outlive_wrapping_pickling_and_a_child_process():
    wrapped = Message("{} ({:.1f} s)", UsageError(Message("Give {folds:3}.")), 2)
    assert printable(pickle.loads(pickle.dumps(wrapped))) == "Give --folds 3. (2.0 s)"
    child = Worker()
    with pytest.raises(UsageError) as caught:
        child.call(partial(refuse, 1))
    child.close()
    assert printable(caught.value).startswith("--slide-mpp is 1.")


def test_every_option_in_a_message_is_a_flag_of_some_command():
    flags = {name.rpartition(" ")[2] for name in flags_of()}
    for path in Path(pathembed.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "Message" and node.args:
                # An f-string here would let braces in a user's text pass for an option.
                assert isinstance(node.args[0], ast.Constant), (path, node.lineno)
                fields = [name for _, name, _, _ in Formatter().parse(node.args[0].value)]
                assert {as_flag(Option(name)) for name in fields if name} <= flags, path
                if not any(isinstance(value, ast.Starred) for value in node.args):
                    assert fields.count("") == len(node.args) - 1, (path, node.lineno)
