"""x"""

from . import log_rule as log_rule  # keep-imports: registers the discharge rule
