"""From the arguments of a public function to the native runtime."""
