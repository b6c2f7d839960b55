"""What is done to a result after denoising, for every method alike."""

from patchpca.retouch.regions import constant_regions
from patchpca.retouch.tone import restore_tone
from patchpca.retouch.totals import REACH, RESULT_REACH, constrain

__all__ = ["REACH", "RESULT_REACH", "constant_regions", "constrain", "restore_tone"]
