"""Every threshold that a decision turns on, with its reason. Sizes are logs of ratios, so 0.03 is about 3%.

What the guided sampler expects of the simulator's errors is in outlook.py.
"""

import math

# How large a difference must be.
TIE = 0.01  # scores this close are equal: fresh launches of the same flags agree no better, but by luck
SCREEN_NOISE = 0.03  # by which two screens of the same flags can differ
WIDE = 0.1  # beyond any noise between launches: a sure loss, a simulator that is wrong, or other work
NEAR_LIMIT = math.log(1.25)  # by which one measurement's tail figure can be off
SURE = 3  # standard errors, for a judgement that is no claim of a win

# Accidents.
TRIES = 2  # once may be chance; what goes wrong twice is believed
LAST_TRY = 3  # where a verdict rests on the measurement, or the tuner itself was lost
MOST_EVICTIONS = 5  # of one measurement's servers; a node that keeps ending them may have its reason
HOPELESS = 8  # sets of flags that serve nothing, before the night is given up

# Confirmation. A study may err in a finalist's favour with a chance of 2.5%, however often it looks.
GAIN_RISK = 0.022
LIMIT_RISK = 0.003
FIRST_SHARE = 0.8  # of those, for the study's first confirmation, which is usually its only one
MOST_PAIRS = 8  # a gain that needs more is within the noise of a day's traffic
MOST_BRIEF_PAIRS = 3  # a lead that needs more was not clear
PAIRS_NEAR_A_LIMIT = 4  # two launches say too little of their own spread
QUEUEING = 4  # a queue that is three quarters full magnifies a change in work this many times

# Reproduction, and `tuner gate`.
HARMLESS = 0.05  # a score this much worse is no loss, however surely it is worse
RULED_OUT = 0.2  # a pass must show that the score is not this much worse
CHANGE_RULED_OUT = 0.1  # the same for a change, whose two sides are measured together
CHANGE_RISK = 0.05  # that so large a loss passes, however often the test looks

# The search.
PRICE = 0.005  # the expected gain, beyond a tie, that pays for a start-up and a screen
FEWEST_TRIALS = 6  # before which the simulator's errors have not shown
DROUGHT = 16  # trials with no gain, after which a search has nothing left to learn from
COMEBACK = math.log(1.2)  # how far a trial may lead at a level that it has yet to play
MOST_RESERVED = 0.6  # of the time after the baseline, for confirmation, so that a short night has a search
MEMORY = 48  # trials that a sampler's model is fitted to, so that its cost does not grow with the study
