"""The text that models are run on when none is given: some prose, some figures and some code."""

TEXT = """\
A river that floods every spring leaves a layer of fine soil on the fields along its banks. Farmers learned long \
ago to plant as soon as the water fell, and to store enough grain for the years in which it came late or not at \
all. Keeping count of those stores was one of the first uses of writing. A clerk pressed marks into wet clay, one \
kind for barley and another for oil, and left the tablet to dry in the sun.

Suppose that a granary holds 1,250 sacks, and that the town eats 35 of them each week. After twelve weeks, 420 \
sacks are gone and 830 remain. How long will the rest last? A short program gives the answer:

def weeks_left(sacks, per_week):
    weeks = 0
    while sacks >= per_week:
        sacks -= per_week
        weeks += 1
    return weeks

"That isn't quite right," said the clerk's daughter, who had been reading over his shoulder. "You forgot the \
mice." He sighed, put down his pen, and went to look for the cat. It was asleep on the warmest tablet in the yard, \
and it did not want to be disturbed. In the end they agreed to add one sack a week for losses, and to check the \
figure again in the autumn, when the new harvest had been brought in and weighed.
"""
