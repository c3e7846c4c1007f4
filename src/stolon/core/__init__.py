"""Dimensions, element types and errors: the words that every layer shares."""
