"""The intermediate representation: a graph of about fifty primitives over symbolic shapes."""
