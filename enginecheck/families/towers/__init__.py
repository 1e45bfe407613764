"""The vision towers of language models, each with its projector. A `Wrapper` names its module here."""
