"""The one helper of this package that clients need in order to run a model. `install` prefers the real package's."""
