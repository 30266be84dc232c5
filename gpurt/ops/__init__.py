"""The operations. Each is a package: its public function, its checks, and a module for each implementation."""
