"""The data that the stages share: the traced graph, the Program, and facts about ops and sizes."""
