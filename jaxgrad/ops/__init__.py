"""The ops. Each file has one order: public function, XLA version, kernel call, rules."""
