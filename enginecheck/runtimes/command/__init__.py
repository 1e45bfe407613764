"""Any other engine, through a runner command."""
