"""Losses for noisy labels: plain ``torch.nn`` modules. docs/losses.md compares them."""

from losses.asymmetric import AELLoss, AGCELoss, AMSELoss, AULLoss
from losses.calling import Loss, LossCall, describe_loss, setup_loss
from losses.combinations import LogitAdjustment, Switch, WeightedSum
from losses.elr import ELRLoss
from losses.focal import FocalLoss
from losses.forward_correction import ForwardCorrection
from losses.gce import GCELoss
from losses.held_out import HeldOutLoss
from losses.missing_labels import SPLC, AsymmetricLoss, BCELoss, HillLoss
from losses.noise_adaptive import NoiseAdaptiveLoss
from losses.sparse_regularization import SparseRegularization
from losses.symmetric import MAELoss, NCELoss, NFLLoss, NNCELoss, RCELoss

__all__ = ["SPLC", "AELLoss", "AGCELoss", "AMSELoss", "AULLoss", "AsymmetricLoss", "BCELoss", "ELRLoss", "FocalLoss",
           "ForwardCorrection", "GCELoss", "HeldOutLoss", "HillLoss", "LogitAdjustment", "Loss", "LossCall", "MAELoss",
           "NCELoss", "NFLLoss", "NNCELoss", "NoiseAdaptiveLoss", "RCELoss", "SparseRegularization", "Switch",
           "WeightedSum", "describe_loss", "setup_loss"]  # fmt: skip
