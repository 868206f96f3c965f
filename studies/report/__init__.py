"""Tables, figures and dashboards from run directories."""
