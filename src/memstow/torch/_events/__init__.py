"""The one place that wraps PyTorch. `fit` and the report both listen here."""

from memstow.torch._events.events import Events, events
from memstow.torch._events.listener import CallModule, Listener
from memstow.torch._events.patches import Patches

__all__ = ["CallModule", "Events", "Listener", "Patches", "events"]
