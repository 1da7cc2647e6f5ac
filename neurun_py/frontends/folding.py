from neurun_py.semantics.folding import check_possible, fold

__all__ = ["check_possible", "fold"]
