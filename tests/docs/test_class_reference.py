"""docs/classes.md: its examples run, and it describes every public class as the code defines it."""

import ast
import doctest
import inspect
import math
import re

import pytest
from support import ROOT

import datamodules
import lightning_modules
import losses
from studies.prediction import Predictor

PAGE = ROOT / "docs/classes.md"
PUBLIC = {name: getattr(module, name) for module in (datamodules, lightning_modules, losses) for name in module.__all__}
PUBLIC["Predictor"] = Predictor


def list_required_names(target):
    """List the required positional parameters. A class forwards ``*args`` to its base class."""
    names = []
    for parameter in inspect.signature(target).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += list_required_names(target.__base__)
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty:
            names.append(parameter.name)
    return names


def test_examples_match_documented_output():
    text = re.sub(r"(?m)^```$", "", PAGE.read_text())  # doctest would take a closing fence for output
    examples = doctest.DocTestParser().get_doctest(text, {}, PAGE.name, str(PAGE), 0)
    results = doctest.DocTestRunner(verbose=False).run(examples)
    assert results.attempted > 0 and results.failed == 0


def test_every_public_name_is_documented():
    entries = re.findall(r"(?m)^(?:\| )?`(\w+)[(`]", PAGE.read_text())
    assert set(PUBLIC) - set(entries) == set()


@pytest.mark.parametrize("name", sorted(set(PUBLIC) - {"Loss", "InputError"}))  # a type alias and a built-in signature
def test_documented_signature_matches_code(name):
    signatures = re.findall(rf"`({name}\(.*?\))`", PAGE.read_text())
    assert signatures
    parameters = inspect.signature(PUBLIC[name]).parameters
    required_names = list_required_names(PUBLIC[name])
    for signature in signatures:
        call = ast.parse(signature.replace(", ...", ""), mode="eval").body
        assert [argument.id for argument in call.args if isinstance(argument, ast.Name)] == required_names
        for keyword in call.keywords:
            assert eval(ast.unparse(keyword.value), {"math": math}) == parameters[keyword.arg].default, keyword.arg
