"""Structured output: compiles what was asked for, and masks each sample to it, with llguidance."""

from firstlight.grammar.compiler import Grammar, Grammars
from firstlight.grammar.constraint import Constraint

__all__ = ["Constraint", "Grammar", "Grammars"]
