"""What a gateway's admin port tells `status`, `explain` and the dashboard. It holds no prompt."""

OVERVIEW_PATH = "/overview"
REQUESTS_PATH = "/requests"
SEARCH_PATH = "/requests/search"
