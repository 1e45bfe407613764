"""Language models that generate text: steps over cached sessions, sampling and the generation loop."""
