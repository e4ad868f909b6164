"""Dictionary induction: matching the rows of two mapped spaces by neighbours, assignment or transport."""
