"""The intermediate representation: a graph of about a hundred primitives over symbolic shapes."""
