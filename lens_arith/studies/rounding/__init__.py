"""The rounding study: can a probe tell whether a number is near a round one?"""
