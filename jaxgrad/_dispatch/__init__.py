"""Decides between an op's kernel and XLA, from where it will run and from its neighbours."""
