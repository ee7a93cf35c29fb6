"""Has Inductor compile the stretches of a finished schedule. Only `inductor.py` names Inductor."""
