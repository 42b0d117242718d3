"""Every limit that a verdict depends on, with its reason."""

import math

# --- What matters --------------------------------------------------------------------------------------------------

# An error is slight below a thousandth of the values in RMS, with none off by a hundredth of the largest: less than
# storing them in 8 bits would do. A slight error beyond rounding is `close`, never a fault.
SLIGHT_DB, SLIGHT_PEAK_SHARE = 60.0, 0.01

# --- Constants, in steps of their stored type ----------------------------------------------------------------------

# Rounding to nearest leaves half a step. A scale that is itself rounded adds a little.
ROUNDED_STEPS = 0.75
# Quantisers that round to suit the data (AdaRound, GPTQ) stay within a step on average, and within a few at most.
TUNED_RMS_STEPS, TUNED_MOST_STEPS = 1.0, 4.0
# A difference is a wrong scale if one factor accounts for most of it and leaves no more than rounding.
GAIN_SHARE, GAIN_LEAVES_STEPS = 0.75, 0.5
# Bias correction has nothing to do with a bias's own size, but on a few channels it may look like a small factor.
COMPENSATING_GAIN = 0.1

# --- An operator's own error ---------------------------------------------------------------------------------------

# Before its last rounding, an integer kernel that rounds twice is off by up to a quarter of a step on average.
KERNEL_STEPS = 0.3
# A declared step counts only up to this share of the reference's values, so a coarser scale buys nothing beyond it.
# The sloppiest honest kernels seen err by a sixth of a step, which stays below a fault down to the next limit.
CREDITED_STEP_SHARE = 0.2
# Values below this many steps in RMS are mostly rounded away, and no operator can be blamed for what is left.
FAINTEST_STEPS = 0.75
# 16-bit curves interpolate in a table of 512 entries, to about this share of their range.
TABLE_SHARE = 2.0**-10
# Wide floats differ by several ulps, through their order of summing and their approximations of curves. Narrow ones
# are mostly computed wide and rounded once.
WIDE_FLOAT_ULPS, NARROW_FLOAT_ULPS = 6.0, 2.0
# Noise that was measured, or derived from a known spacing, is one draw, and the error is another.
NOISE_MARGIN = 2.0
# Sums in float32 leave far less noise than this share of their result. More means that something narrower ran.
FLOAT_NOISE_SHARE = 2.0**-13
# The RMS of n values is uncertain by 1/sqrt(2n) of itself; this many over sqrt(n) makes chance a non-issue.
CHANCE = 4.0
# The largest of millions of independent errors is five or six times their RMS.
PEAK_OVER_RMS = 6.0
# Beyond its allowance an operator is close, and beyond this multiple of it at fault.
FAULT_SEVERITY = 2.0
# An error above a quarter of the signal (12 dB) cannot be told from a fault, whatever noise may explain it.
BLIND_SHARE = 0.25
BLIND_DB = -20 * math.log10(BLIND_SHARE)
# Errors of successive operators add up. If they shrink instead, they cancel: by half of their energy where that
# leaves the operators healthy, and else by nine tenths.
CANCELLED_DB, VANISHED_DB = 3.0, 10.0
# Where one side rounds what it decides on, a value lies that near an edge once in a million; a sort then moves two.
FLIPPED_VALUES, FLIPPED_SHARE = 2, 2.0**-12
# Fusing moves a float32 tensor by rounding alone, which leaves more than this.
UNFUSED_DB = 80.0
HALVED_DB = 20 * math.log10(2)

# --- Outputs ---------------------------------------------------------------------------------------------------------

# What rounding can leave of an output whose operators are not all known to be faithful, by the significant bits of
# the coarsest values behind it: about half of them. Below 11 bits, only survival can be asked for.
ROUNDING_FLOORS_DB = ((53, 160.0), (24, 60.0), (11, 30.0), (0, -math.inf))
# At full precision, each part also has to keep this much, however small it is beside the others.
FULL_PRECISION_PARTS_DB = 30.0
# A regression loses up to 14 points of R² here. It is as strict as can be: one at 8.7 dB was seen to lose none.
SURVIVING_WHOLE_DB = 8.5
# Part by part, models that lost 10 points of task score had at most 5.9 dB, and those that lost 2 at least 8.8 dB.
SURVIVING_PARTS_DB = 7.5
# With half of it error, a signal is gone. Invented inputs, which are weaker than real ones, can show no more than that.
SIGNAL_GONE_DB = 3.0
# A class occurs once its scores, or their errors, add up to one even chance. The others may be lost, as 8 bits lose
# most of 1,000; that holds for a grid as fine as 8 bits from 0 to 1.
OCCURRING_ENERGY, SCORE_STEP = 0.5**2, 1 / 250
# A class is the candidate's alone if the reference's scores for it come to a tenth of the difference in RMS.
PHANTOM_SHARE = 0.1**2
# 8-bit probabilities are 0 below 1/512, so a 0 stands for anything up to that. The floor keeps the divergence finite.
ROUNDED_TO_ZERO, LEAST_PROBABILITY = 1 / 512, 1e-4
# Half-way between the 2 points of accuracy that may be lost and the 10 that may not.
LOST_POINTS = 0.06
# Scores that may be no choice at all have to lose the full 10.
SURELY_LOST_POINTS = 0.1
# Losing 10 points takes 10% of the decisions; a bare index does not show which of them were near ties.
CHANGED_PICKS = 0.08
# On invented inputs most decisions are near ties.
INVENTED_TOP1 = 0.5
# Ranges count as a cause of noise from a quarter of it, since an operator's own error includes its result's rounding.
RANGES_SHARE = 0.25
# Perplexity rises by half at 0.41 nats, and by a tenth at 0.1.
MOST_KL = 0.25
# A tensor that lies wholly below one step is harmless if losing it moves the outputs by under a tenth of their spread.
HARMLESS_LOSS_DB = 20.0
# An output's error belongs to a fused kernel if it shrinks tenfold once the inner tensors are exposed.
FUSED_DB = 20.0

# --- The search ------------------------------------------------------------------------------------------------------

# Inputs are moderate up to here: past 8-bit pixels and the clamps that models are written with, and short of where
# float32 has too few digits left for an angle.
MODERATE_MAGNITUDE = 4096.0
# Rounding varies threefold from one sample to the next, so an error has to grow tenfold to be worth a look inside;
# or threefold, once that takes a tenth of the signal.
PARTING_GROWTH, NOISY_GROWTH, NOISY_DB = 10.0, 3.0, 20.0
# Float32 rounding leaves less than this share of an output's size in any one value, even in a deep network.
PARTING_SHARE = 1e-4
# An input is ill-conditioned if moving it by rounding moves the reference by a tenth of the difference or more.
CONDITIONING_SHARE = 0.1
