/* Plugins for version 1 of the API include this file, so it exists. A library needs nothing of it. */
