"""The kernels of classical models: tree ensembles, and the probabilities of an SVM."""
