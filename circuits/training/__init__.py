"""An import path of the first release."""
