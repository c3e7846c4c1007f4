"""Reverse-mode differentiation. The backward pass is more nodes in the same graph."""

from stolon.passes.autodiff.table import gradients

__all__ = ["gradients"]
