"""The quality gate: does a candidate that computes other numbers still answer as well as the baseline?"""

from tuner.search.quality.judgement import judge_quality
from tuner.search.quality.precision import precision
from tuner.search.quality.reading import read_quality

__all__ = ["judge_quality", "precision", "read_quality"]
