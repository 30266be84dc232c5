"""A file for each op, with its public function, its custom ops and their derivatives."""
