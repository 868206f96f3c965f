"""The classifier, the training methods built on it, its network, its tasks and its callbacks."""

from lightning_modules.classifier import NoisyClassifier
from lightning_modules.co_teaching import CoTeaching

__all__ = ["CoTeaching", "NoisyClassifier"]
