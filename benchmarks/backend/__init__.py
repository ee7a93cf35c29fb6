"""The compile backend beside eager and Inductor, all on memstow's heap."""
