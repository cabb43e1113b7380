# Avazu CTR Prediction: mobile ads by the hour. `id` numbers the rows and is no field.
schema:
  label: click
  time: {column: hour, format: "%y%m%d%H", zone: UTC}
  # For copies that lost their header.
  columns: [
    id, click, hour, C1, banner_pos, site_id, site_domain, site_category, app_id, app_domain,
    app_category, device_id, device_ip, device_model, device_type, device_conn_type, C14, C15,
    C16, C17, C18, C19, C20, C21]
  fields:
    hour_of_day: hour
    C1: categorical
    banner_pos: categorical
    site_id: categorical
    site_domain: categorical
    site_category: categorical
    app_id: categorical
    app_domain: categorical
    app_category: categorical
    device_id: categorical
    device_ip: categorical
    device_model: categorical
    device_type: categorical
    device_conn_type: categorical
    C14: categorical
    C15: categorical
    C16: categorical
    C17: categorical
    C18: categorical
    C19: categorical
    C20: categorical
    C21: categorical
  history:
    site: {keys: [site_id]}
    app: {keys: [app_id]}
