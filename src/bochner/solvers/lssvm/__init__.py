"""The LS-SVM's solvers."""
