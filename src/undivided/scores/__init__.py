"""Functions of each score, which a call takes as `score=`."""

from undivided.scores.score import Score, function, relative

__all__ = ["Score", "function", "relative"]
