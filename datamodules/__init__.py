"""Files → table → split → noise → batches."""

from datamodules.base import NoisyDataModule
from datamodules.noise import (
    AsymmetricNoise,
    InstanceNoise,
    MatrixNoise,
    MissingLabels,
    Noise,
    SinglePositive,
    SymmetricNoise,
    WeakClassifierNoise,
)
from datamodules.sources.demo import DemoDataModule
from datamodules.sources.image_folder import ImageFolderDataModule
from datamodules.sources.image_table import ImageTableDataModule
from datamodules.sources.isic2018 import ISIC2018DataModule
from noisyderm.errors import InputError
from noisyderm.io.files import DataFile

__all__ = ["AsymmetricNoise", "DataFile", "DemoDataModule", "ISIC2018DataModule", "ImageFolderDataModule",
           "ImageTableDataModule", "InputError", "InstanceNoise", "MatrixNoise", "MissingLabels", "Noise",
           "NoisyDataModule", "SinglePositive", "SymmetricNoise", "WeakClassifierNoise"]  # fmt: skip
