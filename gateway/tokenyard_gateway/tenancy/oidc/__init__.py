"""Bearer tokens from a company's issuer, or a cluster's, in place of API keys."""
