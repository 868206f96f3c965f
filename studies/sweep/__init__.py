"""Many runs from one study file."""
