"""The Booking.com challenge of WSDM WebTour 2021."""
