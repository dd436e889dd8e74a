"""The method `auto-es`: an evolution strategy that chooses its own settings as it trains."""
