"""The public facade: opening, building, editing and inspecting a guide."""
